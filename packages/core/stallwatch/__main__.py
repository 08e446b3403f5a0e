from stallwatch.entry import main

main()
