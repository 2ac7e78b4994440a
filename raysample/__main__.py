from raysample.cli import main

main()
