"""The limits on what a user may send, all well above real use. docs/http.md lists them."""

MAX_JOB_BYTES = 64 << 20
MAX_UPLOAD_BYTES = 9 << 30
MAX_READ_BYTES = 512 << 20
"""For an upload that the server reads whole: samples, and the files of an import."""
PIECE_BYTES = 8 << 20
"""Large files are sent and stored in pieces of at most this size."""
MAX_EXTERNAL_FILES, MAX_SAMPLES = 10_000, 64
MAX_PLUGINS, MAX_PLUGIN_BYTES = 32, 16 << 20
MAX_TASKS = 1000
MAX_TENSOR_BYTES = 8 << 30
MAX_TRIALS = 100_000_000
MAX_JOB_TRIALS = 2_000_000_000
"""For the sum of a job's workloads' trials, which is stored in 32 bits."""
MAX_SECONDS = 30 * 86400
MAX_NESTING = 32
MAX_JSON_OBJECTS = 100_000
MAX_JSON_BRACKETS = 1_000_000

MAX_STOCK_MODEL_BYTES = 1 << 30
"""A larger model gets no files with its weights inside. Stock TVM copies those three times."""

MODEL_COPIES = 16
"""A child that handles a model may take this many times its size, beyond its usual memory."""
MAX_RESULTS_BYTES = 256 << 20
"""Of the file that an offline round writes."""
