from orderflow.cli import app

app(prog_name="orderflow")
