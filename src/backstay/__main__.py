from backstay.cli.main import main

main()
