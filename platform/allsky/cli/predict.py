"""`allsky predict`"""

import typer

app = typer.Typer()
