from orchestrator.cli import main

if __name__ == "__main__":  # `plan`'s worker processes import this module
    main()
