"""One pass a file. `tuner.compiler.optimise` runs those that rewrite a graph, in order."""
