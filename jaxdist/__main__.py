"""`python -m jaxdist`."""

from jaxdist.cli.main import app

app(prog_name="jaxdist")
