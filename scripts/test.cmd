@echo off
rem Makes .venv when needed, then runs every check. This is scripts/test for cmd and PowerShell.
setlocal
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0prepare_venv.py" test || exit /b 1
"%~dp0..\.venv\Scripts\python.exe" "%~dp0run_checks.py" %*
