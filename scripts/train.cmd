@echo off
rem Makes .venv when needed, then trains. This is scripts/train for cmd and PowerShell.
setlocal
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0prepare_venv.py" train %*
if %errorlevel% neq 0 exit /b %errorlevel%
"%~dp0..\.venv\Scripts\python.exe" -P -m harness.train %*
exit /b %errorlevel%
