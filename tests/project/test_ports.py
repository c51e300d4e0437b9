import subprocess
import sys

from shared.testing.ports import claim, free_port


def another_process_can_claim(port):
    script = f"from shared.testing.ports import claim; print(claim({port}))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "True\n"


def test_port_is_not_handed_out_again_while_its_server_is_down():
    port = free_port()
    assert not claim(port)
    assert not another_process_can_claim(port)
    assert another_process_can_claim(port + 32_000)
