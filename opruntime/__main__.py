from opruntime.cli import main

main()
