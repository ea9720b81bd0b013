"""CPU classes: the settings that each CPU should have, and where a class has room."""
