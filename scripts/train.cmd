@echo off
rem Makes .venv when needed, then trains. This is scripts/train for cmd and PowerShell.
setlocal
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0prepare_venv.py" train || exit /b 1
"%~dp0..\.venv\Scripts\python.exe" -P -m harness.train %*
