"""What closeknit writes to disk and every later closeknit must open."""
