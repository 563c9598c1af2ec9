"""A board that runs only a stock RPC server of TVM's."""
