"""Reads the deployment's files with the programs that would deploy them."""

import json
import shutil

from shared.testing.binaries import fetch
from tests.support import ROOT, run


def tool(name):
    return fetch("deploy-tools", "docker-compose", "kubernetes-client") / "bin" / name


def copy_deploy_files(folder):
    for name in ("Makefile", "docker-compose.yml"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "deploy", folder / "deploy")
    return folder


def compose_services(checkout, **env):
    command = [tool("docker-compose"), "--profile=*", "config", "--format=json"]
    return json.loads(run(*command, cwd=checkout, env=env).stdout)["services"]
