"""How each family of operators becomes launches. Importing a module registers its rules."""
