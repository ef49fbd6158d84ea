"""`allsky report` and `allsky ui`"""

import typer

app = typer.Typer()
