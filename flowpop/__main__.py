from flowpop.cli import main

main()
