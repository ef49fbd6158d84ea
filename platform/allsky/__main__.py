"""`python -m allsky`"""

from allsky.cli.main import main

main()
