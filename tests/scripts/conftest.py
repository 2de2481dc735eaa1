import sys
from pathlib import Path

# As when a script is run, its neighbours can be imported.
sys.path.append(str(Path(__file__).parents[2] / "scripts"))
