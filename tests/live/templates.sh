# Checks incremental tokenizing on 40-turn chats, with real vocabularies and chat templates. Arguments go to pytest.
# It downloads two tokenizers from Hugging Face.

source tests/live/tokenizing/setup.sh
"$KVATLAS_TOKENIZING_PYTHON" -m pytest -q -rPf --timeout 1200 tests/live/tokenizing/check_templates.py "$@"
