"""How every command behaves at a terminal and in a pipeline."""
