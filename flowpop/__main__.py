from flowpop.cli import app

app(prog_name="flowpop")
