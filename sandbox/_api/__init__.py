"""The public classes that a program holds. They keep no state but the engine behind them."""
