"""What ckptfs needs of the local machine: its cores, memory, threads, forks and files. Knows no store."""
