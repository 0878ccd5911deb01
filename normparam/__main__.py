from normparam.cli import main

main()
