from closeknit.cli.main import main

main(prog_name="closeknit")
