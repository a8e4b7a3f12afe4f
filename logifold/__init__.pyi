from .errors import LogifoldError as LogifoldError
from .estimator import LogifoldClassifier as LogifoldClassifier
from .society.society import Society as Society
from .training.chart import Chart as Chart
from .training.folds import Folds as Folds
from .training.harvest import Harvest as Harvest
from .training.module import LogifoldModule as LogifoldModule
from .voting.certified import CertifiedRule as CertifiedRule
from .voting.decider import Opinion as Opinion
from .voting.evidence import Evidence as Evidence
from .voting.glued import Glued as Glued
from .voting.refined import Refined as Refined
from .voting.rule import Rule as Rule
from .voting.vote import Reasons as Reasons
from .voting.vote import Vote as Vote

__version__: str
