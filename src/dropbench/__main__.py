from dropbench.cli import main

raise SystemExit(main())
