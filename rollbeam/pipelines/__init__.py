"""The commands as jobs, each with its public function, and the executors that run them."""
