from lightning_selective.cli import demo
def main(): pass
