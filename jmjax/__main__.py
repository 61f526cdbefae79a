from jmjax.cli import main

main()
