"""Experiments that reproduce the figures of two papers and test their claims.

The finite-width paper is Naveh et al., "Predicting the Outputs of Finite Networks Trained with
Noisy Gradients". The Neural ODE paper is "Infinitely Deep Residual Networks: Unveiling Wide Neural
ODEs as Gaussian Processes". To add an experiment, subclass `runner.Experiment` and list it here.
"""

from widthwise.experiments import finite_cnns, learning_rates, noisy_training, ode_prior
from widthwise.experiments.cnn_against_lcn import CnnAgainstLcnExperiment
from widthwise.experiments.error_against_width import ErrorAgainstWidthExperiment
from widthwise.experiments.learning_curves import LearningCurvesExperiment
from widthwise.experiments.ode_convergence import OdeConvergenceExperiment
from widthwise.experiments.ode_mnist import OdeMnistExperiment
from widthwise.experiments.runner import Experiment

_IN_PAPER_ORDER: list[type[Experiment]] = [
    LearningCurvesExperiment,
    noisy_training.TrainingTraceExperiment,
    ErrorAgainstWidthExperiment,
    noisy_training.NngpNotNtkExperiment,
    noisy_training.ErgodicityExperiment,
    learning_rates.LearningRateExperiment,
    learning_rates.CnnLearningRateExperiment,
    finite_cnns.CnnFewImagesExperiment,
    finite_cnns.CnnMoreImagesExperiment,
    CnnAgainstLcnExperiment,
    ode_prior.OdeGaussianExperiment,
    OdeConvergenceExperiment,
    ode_prior.OdeEigenvaluesExperiment,
    OdeMnistExperiment,
]
EXPERIMENTS = {experiment.name: experiment for experiment in _IN_PAPER_ORDER}
