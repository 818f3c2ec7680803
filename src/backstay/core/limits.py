"""Limits on size and time, in one place.

Those that users meet are explained in docs/limits.md, and a test compares the values. Each of the
others has a comment.
"""

ID_CHARS = 200
TITLE_CHARS = 200  # of a task, in a list of runs
AMOUNT_USD = 100_000_000  # in the ledger's units, near the most that a 64-bit column holds
TASK_BYTES = 20_000_000  # a task or spec file that the command is given

FILE_BYTES = 100_000_000
IMAGE_FILE_BYTES = 30_000_000
IMAGE_BYTES = 3_750_000  # 5 MB as base64, the most that Anthropic accepts
IMAGE_SIDE = 2_000  # the most that Anthropic accepts in a request with over 20 images
REQUEST_FILES = 100
REQUEST_FILE_BYTES = 14_000_000  # as base64, under the 20 MB of Bedrock and Gemini
FOLDER_DEPTH = 200  # parts in the path of a file that is written
PAGE_LINES = 2_000  # a page of `read`, which says how to go on
PAGE_BYTES = 40_000  # a page of `read`, or the result of `ls`, `glob` or `grep`
CELL_OUTPUT_CHARS = 4_000  # one output of a notebook's cell; its middle is cut
LISTED_PATHS = 500  # from `ls` or `glob`, and in a list of artifacts
GREP_MATCHES = 100  # the result says when it is cut
GREP_CONTEXT_BYTES = 160  # around a match in a long line
SEARCH_SECONDS = 20  # then a search returns what it has, and says so
MOVED_PATHS = 2_000

COPIED_FILE_BYTES = 50_000_000
COPIED_IGNORED_BYTES = 1_000_000
COPIED_BYTES = 500_000_000
ALWAYS_COPIED_BYTES = 4_000  # a file this small does not count towards COPIED_BYTES
SCANNED_PATHS = 250_000
MASKED_BYTES = 20_000_000
NAMED_PATHS = 20  # in one remark of `diff` or `undo`; the rest are counted
RENAME_PAIRS = 40_000  # deleted files times new ones that are compared, to find renames with edits
LAST_WRITE_SECONDS = 5  # a change later than this after a kill is someone else's

COMMAND_SECONDS = 120
MAX_COMMAND_SECONDS = 3_600
OUTPUT_BYTES = 10_485_760
SEARCHED_FOLDERS = 2_000

CHECK_RETRIES = 3  # the default number of failures that go back to the model
CHECK_SECONDS = 1_800  # the default time for one run of a check
CHECK_OUTPUT_CHARS = 16_000  # as the model gets it; the middle is left out
WRAP_UP_SECONDS = 600  # the notice before a timeout is a fifth of the time, up to this
DURATION_DAYS = 3_650  # the longest time in an option

TOOL_RETRIES = 20
OUTPUT_RETRIES = 5
MODEL_ATTEMPTS = 10
FIRST_RETRY_SECONDS = 1  # the wait before a failed request's second attempt
RETRY_AFTER_SECONDS = 300
STALL_SECONDS = 120
THINKING_STALL_SECONDS = 300
REQUEST_SECONDS = 1_800
DRAIN_SECONDS = 5  # for requests in flight at the first Ctrl-C or SIGTERM
ANSWER_PARTS = 5  # of an answer that keeps being cut off; then the run fails
REFUSALS = 2  # by a model in a row; then the run fails
ERROR_LINES = 4  # of an error's causes; the rest are counted
LOOP_PERIOD = 8  # a longer cycle counts as repeats in any order
REMEMBERED_CALLS = 1_000  # by loop detection; older ones count as new

PARALLEL_SUBAGENTS = 4  # the default, for one run
SUBAGENT_DEPTH = 2  # the default number of generations
PLAN_STEPS = 50  # a longer plan is refused
STEP_CHARS = 200  # one step of a plan
AGENTS_MD_BYTES = 100_000
CONFIG_BYTES = 100_000  # a backstay.toml
CHAT_DIFF_LINES = 40  # one change in `backstay chat`

RESULT_TOKENS = 20_000  # by default, a larger result is swapped for a preview
WORKING_SET_TOKENS = 20_000  # of the files in use that a fold keeps
WORKING_SET_STEPS = 15  # how recently such a file must have been used
REFETCHED_STEPS = 200  # how long a fold keeps what the model had to fetch again
REMEMBERED_FETCHES = 1_000  # to tell that something is fetched again
OUTLINE_TOKENS = 30_000  # then the older half of the outlines moves to `.backstay/`
SUMMARY_TOKENS = 2_000  # the `max_tokens` of a summary
SUMMARY_ATTEMPTS = 3  # then the newest lines of the outline stay instead
OVERFLOW_FOLDS = 6  # for one request that overflows the window; then the run fails
GUESSED_OVERFLOWS = 3  # the same, for one that is refused without a reason that we know
CHECKPOINT_STEPS = 100  # between the checkpoints of a long run
RESUMED_CHECKPOINT_STEPS = 5  # the same, for a run that is resumed again and again
USUAL_OUTPUT_TOKENS = 16_384  # an answer under a budget, if the model's own limit is unknown
SAFE_OUTPUT_TOKENS = 4_096  # the same, after a rejection that names no cause
LEAST_ANSWER_TOKENS = 256  # with less room for an answer, the budget is spent
ANSWER_PERCENT = 7
CROWDED_ANSWER_PERCENT = 1
TOKENS_A_SECOND = 1_000  # the most that a request that was lost can have generated
UNKNOWN_WINDOW_TOKENS = 128_000

REMEMBERED_VALUES = 100_000  # in memory, for `reveal`; a durable run still has older ones

GRACE_SECONDS = 2  # for a running tool, once its run is cancelled
LEASE_SECONDS = 1  # of a process that is known to have died
LEASE_TIMEOUT_SECONDS = 300  # by default, of a process that is only silent
OUTAGE_TIMEOUT_SECONDS = 300  # no longer than a lease, so that a run that waits stays its driver's
MAX_TIMEOUT_SECONDS = 86_400  # for `lease_timeout` and `outage_timeout`
LOCK_WAIT_SECONDS = 30
RECONNECT_SECONDS = 5
SILENT_TRANSACTION_SECONDS = 10  # then PostgreSQL ends it
REWRITE_SECONDS = 1  # for a PostgreSQL table after pruning; or else its space is reused
ANSWER_POLL_SECONDS = 0.25  # between looks for someone else's answer, while a handler is asked
STOP_WAIT_SECONDS = 15  # then `backstay stop` exits with code 1, and the stop still stands
SCRATCH_BYTES = 50_000_000
SCRATCH_RECENT = 20

WORKER_RUNS = 50  # at once, by default
WORKER_POLL_SECONDS = 0.16  # between looks for due runs: idle, that takes under 1% of a core
HANDOVER_SECONDS = 25  # Kubernetes follows SIGTERM with SIGKILL after 30
PRESENCE_SECONDS = 10  # between a worker's signs of life
QUEUE_SWEEP_SECONDS = 0.5  # between looks for a dead worker's jobs in a DBOS queue
DEATHS = 5
IDLE_DEATHS = 10
SUSPECT_DEATHS = 2  # then runs are started one by one
SUSPECT_SECONDS = 5  # between those starts
HEALTHY_STEPS = 5  # deaths that are further apart are not in a row
PARK_SECONDS = 10  # a run that has to wait longer for a retry or a poll is parked
FIRST_OUTAGE_SECONDS = 15
OUTAGE_SECONDS = 900
OUTAGE_TRIES = 100
WAIT_DAYS = 3_650  # a sleep, or a wait's time limit
SIGNAL_DAYS = 30
DETACHED_USD = 10  # the default budget of `--detach`
UNANSWERED_SECONDS = 30
NOTICE_CHARS = 2_000  # a notification's message
NOTIFY_SECONDS = 10
NOTIFY_PAUSE_SECONDS = 600  # the longest pause between tries
NOTIFY_HOURS = 72
SUBSCRIPTION_DAYS = 7

BATCH_RUNS = 8  # rows at once, by default
BATCH_API_RUNS = 250  # the same, with `--batch-api`
BATCH_ID_CHARS = 180  # leaves room for a row's number in a run's id
ROW_CHARS = 10_000_000  # a line or a cell of the input
TITLE_ROWS = 20  # in which the header is looked for
OUTPUT_SECONDS = 5  # at least, between two writes of the output
FILL_JOB_SECONDS = 5  # of waiting for more requests to fill a provider's job
FIRST_POLL_SECONDS = 30  # until a job's first poll
LONGEST_POLL_SECONDS = 600  # between later polls
SUBMIT_SECONDS = 15  # of looking for a job whose creation went unanswered
JOB_SKEW_SECONDS = 120  # how far that job's time may be from ours
JOB_SEARCH_SECONDS = 3_600  # how long before the submission that search goes back

ARTIFACT_BYTES = 100_000_000
DOCUMENT_BYTES = 10_000_000
IMPORT_BYTES = 500_000_000  # one commit, which is held in memory and keeps other writers waiting
LOCKED_WORK_BYTES = 1_000_000  # larger content is merged or compressed before its transaction
PATH_BYTES = 1_000
PATH_PART_BYTES = 255
MESSAGE_CHARS = 100_000
EVENT_BYTES = 1_000_000
ARGUMENT_DEPTH = 100  # pydantic cannot serialise much more than twice that
CONFLICT_DIFF_CHARS = 4_000  # the diff in a `VersionConflict`
EVENTS_PER_POLL = 500  # for `subscribe` and the console's streams
POLL_SECONDS = 0.02  # between looks for events by `subscribe`

SQL_CHARS = 100_000  # in one call
SQL_STATEMENTS = 10  # queries in one call
SQL_ROWS = 50  # in a result, by default
SQL_COLUMNS = 100  # in a table's description, by default
SQL_RESULT_BYTES = 65_536  # by default
SQL_SECONDS = 30  # for a call, by default
SQL_CONNECT_SECONDS = 10  # then `ToolsetUnavailable`
SQLITE_VALUE_BYTES = 100_000_000  # one value or row in a query
MCP_CALL_SECONDS = 300  # by default
MCP_CONNECT_SECONDS = 30  # by default
MCP_PING_SECONDS = 2  # before a call; then the server counts as busy, and the call is sent
MCP_FILE_BYTES = 1_000_000  # an `mcpServers` file
TOOL_ERROR_CHARS = 2_000  # an error from a database or an MCP server

FOCUS_PATHS = 10_000  # in a thread's focus
BRIEFING_PATHS = 100  # focused artifacts in the instructions
BRIEFING_CHARS = 24_000  # their content, by default
NOTE_DIFF_CHARS = 6_000  # in a note of others' changes
NOTE_ITEMS = 30  # artifacts in such a note, and as many decisions

OBJECT_BYTES = 10_000_000  # a file that `ObjectStorageToolset` reads, once decompressed
MIRROR_PART_BYTES = 32_000  # as base64 and with one more step, under the 64 KB that Airflow advises
MIRROR_DELAY_SECONDS = 0.1  # until a finished step is copied to the task state store
KILL_SECONDS = 4  # Airflow follows SIGTERM with SIGKILL after 5
KILL_POLL_SECONDS = 0.05  # between looks for a signal to stop a task
TRIGGER_POLL_SECONDS = 5  # as often as Airflow's own trigger for human input

REQUEST_BYTES = 10_000_000
LISTED_ROWS = 500
INBOX_ROWS = 100  # in each of its lists
PAGE_ROWS = 50  # runs, steps or versions on a page
DECIDED_PROPOSALS = 20  # on a page
SEARCH_CHARS = 200  # in a search of runs
SEARCHED_WORDS = 8  # the rest are ignored
SHOWN_BYTES = 1_000_000  # a larger artifact is offered as a download
RENDERED_CHARS = 200_000  # a longer one is shown as plain text
HIGHLIGHTED_LINE_CHARS = 1_000  # a longer line of code is shown as plain text
MARKDOWN_DEPTH = 24  # what is nested deeper is left out
SHOWN_ARGUMENT_CHARS = 4_000  # in a timeline, with a link to the whole
SHOWN_RESULT_CHARS = 2_000  # the same
EXPORT_BYTES = 500_000_000  # an exported run that is read back
SHOWN_DIFF_LINES = 2_000  # on a page, with a link to the whole
STREAM_POLL_SECONDS = 0.1  # between the console's looks for events
EVENT_STREAMS = 200
STALLED_READER_SECONDS = 60  # then a reader of events is disconnected, and can resume
TYPING_CHARS = 20_000  # of a chat turn's live text
LINK_DAYS = 30  # for the token in the link of `backstay serve`
