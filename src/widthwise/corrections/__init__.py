"""The first-order (1/N) correction to the infinite-width posterior and prior.

Start with `expansion`, which states the theory and chooses a route. `route` is the interface that
`quadratic`, `threshold_power`, `layerwise` and `whole_networks` implement. `cumulant` corrects the
prior, and `spherical` the equivalent kernel.
"""
