"""Devices on loopback: a real sshd, and a stand-in for adb's server whose phone is this machine."""

import contextlib
import getpass
import os
import shlex
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from system import system_program


class Sshd:
    """`bin` has an `ssh` that reads only this server's config, in which its name is `pi`."""

    def __init__(self, folder):
        self.folder, self.bin, self.log = folder, folder / "bin", folder / "commands"
        self.program, ssh = system_program("/usr/sbin/sshd"), system_program("ssh")
        self.storage = folder / "it's $(here)"
        self.address = f"ssh://pi{self.storage}?python={sys.executable}"
        self.files = self.storage / "edgemake" / "files"
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (folder / "home").mkdir()
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
            f"KexAlgorithms curve25519-sha256\nPermitUserRC no\nSetEnv HOME={folder}/home\n"
        )
        (folder / "home" / ".bashrc").write_text("echo Welcome\n")
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            f"HostName 127.0.0.1\nPort {self.port}\nUser {getpass.getuser()}\nIdentityAgent none\n"
            f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\nUpdateHostKeys no\n"
            "Ciphers aes128-gcm@openssh.com\n"
        )
        self.bin.mkdir()
        self.log.touch()
        script = f'printf "%s\\n" "$*" >>{self.log}; exec {ssh} -F {folder}/config "$@"'
        (self.bin / "ssh").write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / "ssh").chmod(0o755)
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # its service would make this

    def start(self):
        command = [self.program, "-D", "-f", self.folder / "sshd_config", "-E", self.folder / "log"]
        self.process = psutil.Popen(command)
        while self.process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)
        raise RuntimeError((self.folder / "log").read_text())

    def kill(self):
        """With its sessions and what they run, as a power cut would."""
        if self.process.poll() is None:
            stopped = []  # first, or a session that starts meanwhile would live on
            while new := {self.process, *self.process.children(recursive=True)} - {*stopped}:
                for process in new:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.suspend()
                stopped += new
            for process in stopped:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def commands(self, having=""):
        return [line for line in self.log.read_text().splitlines() if having in line]


class _AdbSession(socketserver.StreamRequestHandler):
    """The client's protocol, and version 2 of the shell's, from adb's SERVICES.TXT."""

    def reply(self, text, status="OKAY"):
        self.wfile.write(f"{status}{len(text):04x}{text}".encode())

    def handle(self):
        while size := self.rfile.read(4):
            service = self.rfile.read(int(size, 16)).decode()
            if service == "host:version":
                return self.reply("0029")
            if service.startswith("shell,"):
                return self.shell(service.partition(":")[2])
            if self.server.offline or "PHONE1" not in service:
                self.server.offline = max(0, self.server.offline - 1)
                return self.reply("device offline", "FAIL")
            if service.endswith(":features"):
                return self.reply("shell_v2")
            self.wfile.write(b"OKAY" + bytes(8 * ("tport" in service)))
        return None

    def shell(self, command):
        self.server.commands.append(command)
        self.wfile.write(b"OKAY")
        given = bytearray()
        while (packet := struct.unpack("<BI", self.rfile.read(5)))[0] != 4:  # the input's end
            given += self.rfile.read(packet[1])
        env = os.environ | {"PATH": f"{self.server.bin}:{os.environ['PATH']}"}
        done = subprocess.run(["sh", "-c", command], input=given, capture_output=True, env=env)
        for kind, data in enumerate([done.stdout, done.stderr, bytes([done.returncode])], 1):
            for at in range(0, len(data), 4096):
                piece = data[at : at + 4096]
                self.wfile.write(struct.pack("<BI", kind, len(piece)) + piece)


class Adb(socketserver.ThreadingTCPServer):
    """`env` points the real client at it. It refuses the next `offline` requests."""

    def __init__(self, folder):
        system_program("adb")
        super().__init__(("127.0.0.1", 0), _AdbSession)
        self.offline, self.commands, self.bin = 0, [], folder / "bin"
        self.storage = folder / "phone"
        self.env = {"ADB_SERVER_SOCKET": f"tcp:127.0.0.1:{self.server_address[1]}"}
        runners = shlex.join([sys.executable, str(Path(__file__).with_name("android_runners.py"))])
        programs = {
            "getprop": "case $1 in ro.soc.model) echo SM8650;; ro.product.model) echo Phone;; esac",
            "dumpsys": "echo '  temperature: 312'",
            **{name: f'exec {runners} {name} "$@"' for name in ("llama_main", "executor_runner")},
        }
        self.bin.mkdir()
        for name, script in programs.items():
            (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
            (self.bin / name).chmod(0o755)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def address(self, runner):
        return f"adb://PHONE1{self.storage}?runner={self.bin / runner}"
