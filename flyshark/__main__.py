from flyshark.cli import main

main()
