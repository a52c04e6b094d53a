from kvfence.cli.main import main

main()
