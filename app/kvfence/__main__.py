from kvfence.cli import main

main()
