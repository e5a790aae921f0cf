from jaxattn.cli import main

main()
