from easylens_cli.main import main

main()
