"""`lm search`."""

from lm.cli.embed import define_search as define_search
from lm.cli.embed import run_search as run_search
