from muster.cli._main import main

main()
