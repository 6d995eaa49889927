import ast
import re

from tests.docs.pages import text_of
from tests.servers import REPOSITORY


def test_each_quoted_message_is_in_the_source():
    trees = [ast.parse(path.read_text()) for path in (REPOSITORY / "ckptfs").rglob("*.py")]
    source = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    tables = re.findall(r"(?m)^\| Message \|.*\n((?:\|.*\n)+)", text_of("docs/failures.md"))
    messages = re.findall(r"(?m)^\| `(.*?)` \|", "".join(tables))
    assert messages
    assert not [message for message in messages if not all(part in source for part in message.split(" ... "))]
