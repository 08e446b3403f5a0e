from stallwatch.cli import main

main()
