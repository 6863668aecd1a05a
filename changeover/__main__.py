from changeover.cli import main

main(prog_name="changeover")
