"""`scan`, and GRU and LSTM layers."""
