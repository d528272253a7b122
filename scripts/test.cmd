@echo off
rem Makes .venv when needed, then runs every check. This is scripts/test for cmd and PowerShell.
setlocal
if not defined PYTHON set "PYTHON=python"
"%PYTHON%" "%~dp0prepare_venv.py" test
if %errorlevel% neq 0 exit /b %errorlevel%
"%~dp0..\.venv\Scripts\python.exe" "%~dp0run_checks.py" %*
exit /b %errorlevel%
