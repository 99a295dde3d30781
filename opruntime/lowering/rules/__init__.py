"""How each family of operators becomes steps. Importing a module registers its rules."""
