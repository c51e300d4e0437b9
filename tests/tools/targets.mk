.PHONY: test-image test-removal

test-image: .venv/installed
	$(BIN)/pytest -m image $(ARGS)

# All of `make test` once more, in a copy without the example.
test-removal: .venv/installed
	ALL_OF_SHARED=1 $(BIN)/pytest tests/tools/test_forking.py -k without_the_example
