from rankguard.cli.main import main

main()
