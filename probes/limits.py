"""The largest input that a study may have. Beyond these it is refused before any long work."""

FILE_BYTES = 1 << 30  # of a data file, unpacked
DOCUMENT_BYTES = 1 << 28  # of a JSON document or a workbook, which cannot be read row by row
FILE_ROWS = 5_000_000
STUDY_ROWS = 200_000
PROMPT_CHARACTERS = 2_000_000
STUDY_CHARACTERS = 100_000_000
NEW_TOKENS = 32_768
PERMUTATIONS = 100_000
RESAMPLES = 100_000
RESAMPLED_ROWS = 2_000_000_000  # resamples times rows
TRIALS = 5_000_000  # of one steering claim
REGEX_SECONDS = 1.0  # on one completion
