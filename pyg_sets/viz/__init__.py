"""Pictures of training, of results, and of what a model looks at.

Each function returns a matplotlib ``Figure``: call its ``savefig``. None needs a display or touches
pyplot's state, and names are drawn as they are written, never as mathematics.
"""

from pyg_sets.viz.charts import confusion_matrix, learning_curves, predicted_against_true
from pyg_sets.viz.sets import attention, balls, clouds, critical_points

__all__ = [
    "attention",
    "balls",
    "clouds",
    "confusion_matrix",
    "critical_points",
    "learning_curves",
    "predicted_against_true",
]
