"""Settings that nbval's kernels inherit."""

import os

# Whether a progress bar appears depends on the machine's speed, so nbval cannot compare it.
os.environ["TQDM_DISABLE"] = "1"
