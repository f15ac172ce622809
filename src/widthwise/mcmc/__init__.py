"""Markov chain Monte Carlo for the posterior of a finite network.

`api` validates the arguments into a `FiniteProblem` and gives a `ChainAlgorithm` to the `RunLoop`.
The algorithm, which is `langevin.LangevinTraining` or `sampler.Sampler`, warms the chains up
and builds a `TransitionKernel`. The loop runs that kernel in blocks of draws, accumulates them
in a `ChainHistory`, saves checkpoints, and stops on the `Diagnostics` and the standard errors.
"""
